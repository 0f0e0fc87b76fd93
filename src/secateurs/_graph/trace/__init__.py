"""Recording one forward pass, finding the layers in it, and running it again."""
