"""`mode=plan`: the memory and the tokens that a job will take, worked out without its weights or a GPU."""
