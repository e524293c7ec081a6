"""ATen operators to loop IR, one file for each family. Importing the package registers them."""
