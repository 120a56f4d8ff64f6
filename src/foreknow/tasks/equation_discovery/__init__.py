"""`discover`: the differential equation behind measurements. It keeps no model."""
