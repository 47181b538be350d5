"""Each check gives one row of the report."""
