"""Docker: images, containers, and the programs that run inside them."""
