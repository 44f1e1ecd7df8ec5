"""The tables in which a Program shows its plan. Their types, sizes and placements are read from the ranks' graphs."""
