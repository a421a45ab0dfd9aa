"""What a job is: its keys, its defaults, the rules it must obey and where it runs."""
