"""The store, through which hooks use the weights of all ranks as one model. Start at `store.py`."""
