"""The run folder: its layout, what it says of the job, and its ledgers sorted into attempts."""
