"""Train one transformer on machines that are unequal and far apart. See `farspan --help`."""
