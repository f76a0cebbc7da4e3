"""A regular package, or one called `tests` that another library installs would hide it."""
