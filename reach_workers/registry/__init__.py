"""Reading a registry folder. No tool code is imported here.

`documents` parses the files, `models` validates each entry with the types in `fields`, `tools` turns entries
into tools, and `loading` drives them all and asks each connector for its part.
"""
