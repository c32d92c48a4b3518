"""What happens to a tool's result: encoding, masking, shortening and paging. Start at `shaping.py`."""
