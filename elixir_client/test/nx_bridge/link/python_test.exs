defmodule NxBridge.Link.PythonTest do
  # Changes the VM's environment variables.
  use ExUnit.Case, async: false

  import ExUnit.CaptureIO

  alias NxBridge.Error
  alias NxBridge.Link.Python

  @moduletag :tmp_dir

  # A machine with an empty cache and nothing on PATH.
  setup %{tmp_dir: tmp_dir} do
    {:ok, %{executable: python}} = Python.resolve([])
    bin = Path.join(tmp_dir, "bin é")
    cache = Path.join(tmp_dir, "cache é")
    File.mkdir_p!(bin)

    changes = %{"PATH" => bin, "NX_BRIDGE_CACHE_DIR" => cache, "NX_BRIDGE_PYTHON" => nil}
    before = for {name, _} <- changes, do: {name, System.get_env(name)}
    on_exit(fn -> System.put_env(before) end)
    System.put_env(changes)

    %{python: python, bin: bin, cache: cache}
  end

  defp command(%{bin: bin}, name, script) do
    path = Path.join(bin, name)
    File.write!(path, "#!/bin/sh\n#{script}\n")
    File.chmod!(path, 0o755)
    path
  end

  # tests/test_install.py runs the real installers. This one writes down what it is asked for.
  defp with_installer(%{python: python} = context) do
    command(context, "python3", ~s(exec "#{python}" "$@"))

    command(context, "uv", """
    PATH=/bin:/usr/bin
    for last; do :; done
    if [ "$1" = venv ]; then mkdir -p "$last/bin" && ln -s "#{python}" "$last/bin/python"; fi
    if [ "$1" = pip ]; then echo "$@" >> "#{context.bin}/installs"; fi
    """)
  end

  defp with_gpus(context, table) do
    script = ~s(if [ "$1" = -L ]; then echo 'GPU 0: Example'; else echo '#{table}'; fi)
    command(context, "nvidia-smi", script)
  end

  defp installs(context) do
    context.bin |> Path.join("installs") |> File.read!() |> String.split("\n", trim: true)
  end

  defp quietly(fun), do: :stderr |> with_io(fun) |> elem(0)

  describe "NX_BRIDGE_PYTHON" do
    test "is used as it is, with the matching source", context do
      System.put_env("NX_BRIDGE_PYTHON", context.python)
      assert {:ok, %{executable: python, env: env}} = Python.resolve([])
      assert python == context.python

      script = "import bridge; print(bridge.__version__, end='')"
      version = to_string(Application.spec(:nx_bridge, :vsn))
      assert System.cmd(python, ["-P", "-c", script], env: env) == {version, 0}
      refute File.exists?(context.cache)
    end

    test "is given settings that glibc can read, with the user's own last", context do
      before = System.get_env("GLIBC_TUNABLES")
      on_exit(fn -> System.put_env(%{"GLIBC_TUNABLES" => before}) end)

      for {users, given} <- [{nil, ""}, {"glibc.malloc.check=1", ":glibc.malloc.check=1"}] do
        System.put_env(%{"NX_BRIDGE_PYTHON" => context.python, "GLIBC_TUNABLES" => users})
        assert {:ok, %{env: env}} = Python.resolve([])
        assert {"GLIBC_TUNABLES", "glibc.malloc.hugetlb=1" <> given} in env
      end
    end

    test "must exist" do
      System.put_env("NX_BRIDGE_PYTHON", "/no/such/python")
      assert {:error, %Error{reason: :python, message: message}} = Python.resolve([])
      assert message =~ ~s(NX_BRIDGE_PYTHON is "/no/such/python") and message =~ "3.11 or later"
    end

    test "must be new enough", context do
      System.put_env("NX_BRIDGE_PYTHON", command(context, "old", "echo Python 3.9.18"))
      assert {:error, %Error{reason: :python, message: message}} = Python.resolve([])
      assert message =~ "which is Python 3.9:"
    end

    test "must have the sidecar's packages", context do
      bare = command(context, "bare", ~s(exec "#{context.python}" -S "$@"))
      System.put_env("NX_BRIDGE_PYTHON", bare)
      assert {:error, %Error{reason: :python, message: message}} = Python.resolve([])
      assert message =~ "pip install 'jax>="
    end
  end

  describe "the private environment" do
    test "is built on first use, with progress, and then reused", context do
      with_installer(context)
      {{:ok, first}, progress} = with_io(:stderr, fn -> Python.resolve([]) end)
      assert progress =~ "installing JAX into #{context.cache}"
      assert String.starts_with?(first.executable, context.cache)

      assert Python.resolve(platform: :cpu) == {:ok, first}
      assert [install] = installs(context)
      assert install =~ "jax>=" and install =~ "tensorstore"
      refute install =~ "nx-bridge" or install =~ "cuda12"
    end

    test "gets CUDA where there is a GPU", context do
      with_installer(context)
      command(context, "nvidia-smi", "echo 'GPU 0: Example'")
      assert {:ok, _} = quietly(fn -> Python.resolve([]) end)
      assert hd(installs(context)) =~ "jax[cuda12]"
    end

    for {gpus, build} <- [
          {"575.57.08, 9.0", "cuda12"},
          {"580.65.06, 7.5", "cuda13"},
          {"580.65.06, 8.0\n580.65.06, 7.0", "cuda12"}
        ] do
      test "gets #{build} beside a CPU environment once it sees #{inspect(gpus)}", context do
        with_installer(context)
        {:ok, cpu} = quietly(fn -> Python.resolve([]) end)
        with_gpus(context, unquote(gpus))
        assert Python.resolve(devices: 8) == {:ok, cpu}
        assert quietly(fn -> Python.resolve([]) end) != {:ok, cpu}
        assert List.last(installs(context)) =~ "jax[#{unquote(build)}]"
      end
    end

    test "keeps to the CPU's if the GPU's cannot be installed", context do
      with_installer(context)
      cpu = quietly(fn -> Python.resolve([]) end)
      with_gpus(context, "580.65.06, 10.0")
      command(context, "uv", "exit 1")
      resolve = fn -> assert quietly(fn -> Python.resolve([]) end) == cpu end
      assert ExUnit.CaptureLog.capture_log(resolve) =~ "running on the CPU, without cuda13"
    end

    test "is chosen for Blackwell by the driver, and for a TPU by its PCI ids", context do
      for {slot, device, builds} <- [{"nic", "0x0042", []}, {"chip", "0x0063", [:tpu]}] do
        File.mkdir_p!(folder = Path.join([context.tmp_dir, "pci", slot]))
        File.write!(Path.join(folder, "vendor"), "0x1ae0\n")
        File.write!(Path.join(folder, "device"), device <> "\n")
        assert NxBridge.Link.Hardware.builds(Path.dirname(folder)) == builds
      end

      with_gpus(context, "580.65.06, 12.0")
      assert NxBridge.Link.Hardware.builds() == [:cuda13]
    end

    test "doesn't download CUDA where there is no GPU" do
      assert {:error, %Error{reason: :platform} = error} = Python.resolve(platform: :cuda)
      assert error.message =~ "install NVIDIA's driver, or use :cpu"
    end

    test "needs a Python" do
      assert {:error, %Error{reason: :python, message: message}} = Python.resolve([])
      assert message =~ "no Python on PATH" and message =~ "NX_BRIDGE_PYTHON"
    end

    test "names a Python that is too old", context do
      old = command(context, "python3", "echo Python 3.10.4")
      assert {:error, %Error{reason: :python, message: message}} = Python.resolve([])
      assert message =~ "#{old} is Python 3.10"
    end

    test "reports the builder's failure", context do
      with_installer(context)
      File.write!(context.cache, "")
      assert {:error, %Error{reason: :python} = error} = Python.resolve([])
      assert error.message =~ context.cache
    end
  end

  describe "mix nx_bridge.install" do
    test "builds what a later first use takes, without the device", context do
      with_installer(context)
      install = fn -> Mix.Tasks.NxBridge.Install.run(~w(--accelerator cuda)) end
      output = quietly(fn -> capture_io(install) end)

      assert {:ok, %{executable: python}} = Python.resolve([])
      assert output =~ "The cuda environment is ready: #{python}"
      assert [_] = installs(context)
    end

    test "refuses an unknown accelerator" do
      assert_raise Mix.Error, ~r/cpu\|cuda\|tpu.*got: --accelerator gpu/, fn ->
        Mix.Tasks.NxBridge.Install.run(~w(--accelerator gpu))
      end
    end
  end
end
