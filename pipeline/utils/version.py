"""The release. The service reports it even where only the package's files were copied."""

VERSION = "0.4.0"
