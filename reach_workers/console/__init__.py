"""The console: pages rendered on the server, with one small script and nothing from other hosts.

A new page is a view function, a template that extends `base.html`, and a `page()` in its module's `ROUTES`.
"""
