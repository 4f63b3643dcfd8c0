"""From a batch of curves to chunks and back: padding, compiling, threads, devices and retries."""
