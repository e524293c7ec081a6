"""The interpreter that defines what the IR means."""
