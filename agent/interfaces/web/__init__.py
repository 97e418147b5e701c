"""The dashboard: a page, and the routes by which it calls `Service`."""
