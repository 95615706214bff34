"""Starting, saving, resuming and stopping a job."""
