"""Reading what earlier releases stored. Nothing is written in these formats."""
