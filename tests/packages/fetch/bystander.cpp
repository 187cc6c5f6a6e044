// Links nothing of shardsim, and so must get none of its flags.
int main() { return 0; }
