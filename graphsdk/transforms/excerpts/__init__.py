"""Finding the nodes that make up one layer of a model, in a single-device graph or in a rank's."""
