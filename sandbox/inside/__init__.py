"""The programs that run inside containers. They use relative imports: the image renames this package."""
