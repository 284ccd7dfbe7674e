"""Reading rows from files and turning them into examples."""
