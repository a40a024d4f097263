//! Wire protocols, health and metrics.
