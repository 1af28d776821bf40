"""Class lists, and the mapping from the values in label files to class ids."""
