"""The ways to reach a host. A transport starts bash there, and returns a byte pipe."""
