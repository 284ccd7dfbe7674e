"""The command line, and the processes of a job. Up to starting the ranks, it imports no torch."""
