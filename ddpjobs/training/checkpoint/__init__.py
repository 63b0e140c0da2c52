"""What goes into a checkpoint, and the back ends that write and load one."""
