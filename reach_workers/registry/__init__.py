"""Reading a registry folder. No tool code is imported here."""
