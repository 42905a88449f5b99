"""Arrays in, codes and scales out. No modules, files or printing."""
