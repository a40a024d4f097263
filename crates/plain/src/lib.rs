//! A plain float32 interpreter of programs: the twin of every fast kernel.
