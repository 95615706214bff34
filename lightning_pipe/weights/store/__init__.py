"""The weight store, through which hooks use weights on all ranks as one model. Start at `store.py`."""
