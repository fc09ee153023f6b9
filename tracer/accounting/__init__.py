"""Parameters and costs, added up from a trace."""
