"""The schemes that `shard`'s keywords ask for. `driver.py` applies them in turn."""
