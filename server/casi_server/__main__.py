from casi_server.main import main

main()
