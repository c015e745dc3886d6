Application.put_env(:nx_bridge, :clients, default: [platform: :cpu, devices: 8])
Application.put_env(:nx_bridge, :add_backend_on_inspect, false)
Logger.configure(level: :warning)

ExUnit.start()
