"""Help for those who write a host: record our calls, and find the fault in theirs."""
