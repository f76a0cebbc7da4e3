"""LeJEPA: views of an image should agree, and a batch of them should look like a standard normal."""
