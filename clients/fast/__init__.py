"""A frozen view of a model, built for the many input gradients that an attack takes."""
