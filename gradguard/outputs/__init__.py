"""Where reports go: loggers, TensorBoard, alerts and evidence folders."""
