"""How jobs, updates and the model travel between the coordinator and its workers."""
