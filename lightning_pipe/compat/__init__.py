"""What differs between the supported versions of Python and torch. No other part asks for a version."""
