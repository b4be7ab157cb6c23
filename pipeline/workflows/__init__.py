"""The whole jobs behind the commands: learn, train, evaluate, review, search, report, export and experiment."""
