"""Long-term memory: notes and passages of documents. Its SQL is in `store.memory`."""
