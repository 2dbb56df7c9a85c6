"""The mesh, joining a cluster, messages between hosts, and the compiler's options."""
