"""Lightning's hooks, made aware of stages. It holds no algorithms."""
