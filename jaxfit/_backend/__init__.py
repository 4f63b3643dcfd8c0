"""Everything that knows of XLA or jaxprs: tracing, compiling, and the forms that run fastest."""
