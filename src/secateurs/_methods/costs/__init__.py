"""A traced model's MACs, parameters, bytes and time, as functions of the options."""
