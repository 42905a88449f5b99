"""The public functions, one file for each. They read arguments and call the parts below."""
