"""Works out, from the program's bytecode, when unnamed calls at different lines prove a skip."""
