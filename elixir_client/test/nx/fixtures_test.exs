defmodule NxBridge.FixturesTest do
  use ExUnit.Case, async: true

  alias NxBridge.{Agreement, Fixtures}

  @tag :tmp_dir
  test "the programs that pytest runs are what we export today", %{tmp_dir: fresh} do
    Fixtures.write(fresh)
    advice = "run `MIX_ENV=test mix nx_bridge.fixtures`"
    assert Enum.sort(File.ls!(Fixtures.folder())) == Enum.sort(File.ls!(fresh)), advice

    for file <- File.ls!(fresh), Path.extname(file) == ".nxb" do
      [stored, current] =
        for folder <- [Fixtures.folder(), fresh] do
          answers = Fixtures.read_answers(Path.join(folder, Path.rootname(file) <> ".answers"))
          Map.put(answers, :program, File.read!(Path.join(folder, file)))
        end

      # Another version of Nx may spell the same function with other ops.
      assert stored.nx != current.nx or stored.program == current.program,
             "#{file} is stale: #{advice}"

      assert Agreement.differences(
               {stored.inputs, stored.outputs},
               {current.inputs, current.outputs}
             ) == [],
             "the answers to #{file} are stale: #{advice}"
    end
  end
end
