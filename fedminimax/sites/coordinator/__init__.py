"""The coordinator's end. It holds no rows, and trains with the usual `Trainer` over a transport to the sites."""
