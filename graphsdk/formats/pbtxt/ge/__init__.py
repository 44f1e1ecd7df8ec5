"""Reading the dumps that GE itself writes, which are pictures of graphs and cannot run."""
