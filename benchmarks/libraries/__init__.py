"""A default guard on other people's libraries."""
